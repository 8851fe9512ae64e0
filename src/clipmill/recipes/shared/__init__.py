"""What several recipe packages use. They import nothing from each other."""
