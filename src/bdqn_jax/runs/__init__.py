"""The files of a run, and their formats. Nothing below this package touches a file."""
