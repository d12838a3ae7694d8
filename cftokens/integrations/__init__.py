"""Our noise inside other libraries."""
