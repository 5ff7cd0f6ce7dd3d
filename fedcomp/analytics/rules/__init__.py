"""Every rule on disclosure. Methods and models import only `figures` and `limits`."""
