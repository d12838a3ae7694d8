"""What the explorer and the servers share: a port to listen on, and the checks that keep other sites out."""
