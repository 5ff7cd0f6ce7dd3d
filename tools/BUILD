# Makes this folder a package, so that its rules can be loaded.
