"""What is kept between requests: the turns that models wrote, the Responses API's responses, and their stores."""
