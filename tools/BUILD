exports_files(["generate_protos.py"])
