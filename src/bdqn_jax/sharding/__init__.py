"""All that knows about devices and hosts. The rest of the library sees a `Placement`."""
