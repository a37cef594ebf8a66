"""One driver for both loops, with its records, its files and its reports of progress."""
