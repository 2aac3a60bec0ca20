"""The process and the app: routes, the exchange, access, limits and telemetry."""
