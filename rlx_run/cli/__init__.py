"""The command line. Commands import what they run only when they run, to keep starting quick."""
