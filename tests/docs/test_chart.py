from benchmarks import chart


def test_the_chart_has_a_bar_for_each_row_of_its_table():
    page = (chart.DOCS / "performance.md").read_text()
    table = page.partition("| weights | work |")[2].partition("\n\n")[0]
    assert chart.CHART.read_text() == chart.draw(page)
    assert chart.draw(page).count("×</text>") == table.count("×") > 0
