from kvboost.cli.terminal import print_table, printable


def test_control_characters_are_escaped():
    assert printable("a\x1b[2J\r\x9b\tb\né") == "a\\x1b[2J\\r\\x9b\tb\né"


def test_a_table_leaves_out_empty_columns_and_cells(capsys):
    print_table("title", [{"a": "1", "empty": "", "b": "2"}, {"b": "3"}])
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.strip(" ─")]
    assert lines == [["title"], ["a", "b"], ["1", "2"], ["3"]]
