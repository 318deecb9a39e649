"""2,000 mixed requests from 16 clients, some of them refused and some broken off."""

import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from served import LIMIT, ask, openai, save_model, server

CLIENTS, REQUESTS, ROUND = 16, 2000, 400


def kinds_of_request():
    chance = random.Random(0)
    for number in range(40):
        shared = "Some text that they share. " * 20 * (number % 2)
        words = " ".join(str(chance.randrange(10)) for _ in range(chance.randrange(1, 40)))
        sampling = {"temperature": 1, "seed": number} if number % 3 == 0 else {}
        stop = {"stop": ["er", "in"]} if number % 5 == 0 else {}
        way = {"max_tokens": chance.randrange(1, 12), "stream": chance.random() < 0.5}
        yield shared + words, way | sampling | stop


def test_memory_stays_flat_and_each_answer_is_the_one_given_alone(tmp_path):
    name, kinds = save_model(tmp_path), list(kinds_of_request())

    def one_request(number):
        chance = random.Random(number)
        (text, settings), expected = chance.choice(list(zip(kinds, alone, strict=True)))
        if number % 20 == 0:
            with pytest.raises(openai.BadRequestError):
                ask(client, name, "a " * LIMIT)
        elif number % 5 == 0:
            # A prompt of its own, which leaves blocks that nobody will share.
            request = {"model": name, "prompt": f"{number} {text}", "max_tokens": LIMIT}
            with client.completions.create(**request, stream=True) as stream:
                next(stream)
        else:
            assert ask(client, name, text, **settings) == expected

    with server(name, "-o", f"max_model_len={LIMIT}") as (process, client):
        alone = [ask(client, name, text, **settings) for text, settings in kinds]
        family = [parent := psutil.Process(process.pid), *parent.children()]
        sizes = []
        with ThreadPoolExecutor(CLIENTS) as pool:
            for first in range(0, REQUESTS, ROUND):
                list(pool.map(one_request, range(first, first + ROUND)))
                sizes.append(sum(each.memory_info().rss for each in family) / 1e6)
                print(f"{sizes[-1]:.0f} MB after {first + ROUND} requests", flush=True)
    assert sizes[-1] < sizes[1] + 30
