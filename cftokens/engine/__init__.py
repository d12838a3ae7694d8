"""From requests to rows, through the scheduler and a decoder, to traces."""
