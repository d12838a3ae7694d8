"""What every part uses: errors, files, progress, and how an option is declared."""
