"""Mock model servers: one scripted engine, behind vLLM's and SGLang's HTTP or the gRPC that smg speaks."""
