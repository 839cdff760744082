"""Protobuf schemas, and its wire format in bulk."""
