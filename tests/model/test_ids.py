from tokenweir.model.ids import Ids, encode_json


def test_runs_of_any_form_join_into_one_sequence():
    ids = Ids.joined([[], [7, 50256], Ids.of([]), Ids.of((0,)), [], [12]])
    assert (len(ids), list(ids), ids[1], ids[2:]) == (4, [7, 50256, 0, 12], 50256, [0, 12])
    assert encode_json({"prompt": ids}) == b'{"prompt":[7,50256,0,12]}'


def test_no_ids_are_an_empty_array():
    assert not Ids.joined([[]])
    assert encode_json(Ids.joined([])) == b"[]"
