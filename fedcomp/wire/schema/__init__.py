"""The messages of the format. tools/generate_protos.py writes the code from the .proto files."""
