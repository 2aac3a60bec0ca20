# The places where today's product differs on purpose, as regular expressions, each with why no program breaks.
/messages/body/content was .*thinking: thinking is off on the Messages API unless asked for; the changelog has the step
/messages, streamed/frames was: the same
/(messages.*|count_tokens.*)/input_tokens was: the prompt now holds the template's closed, empty thought
