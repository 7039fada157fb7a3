"""One file or folder for each export target: its names, signatures and file layout."""
