"""Which images a history loses past `max_images`, and what the model is told."""

from tests.support.chat import ask
from tests.support.fake_server import FakeServer
from tests.support.gateway import entry, running_gateway
from tests.support.images import data_url, image_part, png


def test_the_oldest_image_is_left_out_with_a_true_note(chat_folder):
    urls = [data_url(png((red, 0, 0))) for red in (1, 2, 3)]
    history = []
    for url in urls:
        history += [{"role": "user", "content": [image_part(url)]}, {"role": "assistant", "content": "Red."}]
    with (
        FakeServer("sglang", chat_folder, sees=True) as fake,
        running_gateway(entry(fake, image_placeholder="<|endoftext|>", max_images=2)) as client,
    ):
        ask(client, history[:-1])
    sent = str(fake.asked[-1].images)
    assert [url.partition(",")[2] in sent for url in urls] == [False, True, True]
    assert fake.last_prompt.startswith("<|turn|>user\n[image left out]<|end|>")
