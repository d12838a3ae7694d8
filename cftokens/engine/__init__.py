"""What the public functions share: from requests to rows, through a decoder, to traces."""
