"""The Triton programs. `formats` is their reference. Their arguments have Triton's own types."""
