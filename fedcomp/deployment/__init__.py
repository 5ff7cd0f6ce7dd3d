"""A federation across organisations. docs/deployment.md is its manual.

`trust` has the files that a party keeps, `parties` what sites and key holders agree to do,
`runs` the studies that sites drive, and `transport` the gRPC between them and the server. Only
`transport` and `factory` import gRPC.
"""
