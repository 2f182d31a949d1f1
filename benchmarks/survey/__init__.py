"""Times every contract through each interface that users call: `make survey`."""
