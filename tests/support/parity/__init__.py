"""Reading the originals' recordings, and putting them in our terms."""
