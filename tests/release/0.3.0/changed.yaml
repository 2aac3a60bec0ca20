# The places where today's product differs on purpose, as regular expressions, each with why no program breaks.
