"""The in-process and MPI transports between workers and servers."""
