from engines.releases import matrix, records, write_docs


def test_the_generated_pages_are_current():
    for path, text in write_docs.pages().items():
        assert path.read_text() == text, "run `make docs`"


def test_every_release_that_we_call_tested_has_passing_runs():
    assert sorted(records.cpu_runs()) == matrix.CELLS, "run `make test-releases`"
