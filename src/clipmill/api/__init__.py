"""The Python functions behind the commands. Importing a module here loads neither torch nor numpy."""
