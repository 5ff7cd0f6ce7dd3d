"""The async executor protocol, its layers, and the contexts built from them."""
