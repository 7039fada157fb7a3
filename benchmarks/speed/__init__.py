"""The speed benchmark. Modules that the peers' environment runs import nothing of jaxrl."""
