"""What is stored: traces and episodes, and how two of them differ."""
