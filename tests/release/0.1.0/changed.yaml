# The places where today's product differs on purpose, as regular expressions, each with why no program breaks.
/responses.*/(tools|temperature|top_p) was (\[\]|null),: a response now echoes what was used, where it had a stand-in
/check/argument 1/required was true,: "`check` can do without a MODEL, given --upstream or --config"
/responses.*/item/encrypted_content was null,: Open Responses allows only a string, so an item starts with that of no text
/messages/body/content was .*thinking: thinking is off on the Messages API unless asked for; the changelog has the step
/messages, streamed/frames was: the same
/(messages.*|count_tokens.*)/input_tokens was: the prompt now holds the template's closed, empty thought
