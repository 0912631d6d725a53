"""What is watched: one folder for each library, and one file for each thing in it."""
