import pytest

from strategies import History, InputError

SESSIONS = {2: {"basket": [3, 0], "clicks": [3]}, 0: {"basket": [1], "impressions": [4, 2, 1]}}


def make_history(**options):
    return History.of([0], [2], n_consumers=3, n_items=5, **options)


def test_session_rows_follow_consumers_and_keep_event_order():
    session = make_history(sessions=SESSIONS).get_session([2, 1, 0])
    assert session.basket.tolist() == [[3, 0], [-1, -1], [1, -1]]
    assert session.clicks.tolist() == [[3], [-1], [-1]]
    assert session.impressions.tolist() == [[-1, -1, -1], [-1, -1, -1], [4, 2, 1]]


def test_session_is_empty_on_home_page():
    history = make_history()
    assert history.placement == "home"
    assert [items.shape for items in history.get_session([0, 1])] == [(2, 0)] * 3


def test_basket_is_ineligible_only_in_cart():
    product_page = make_history(sessions=SESSIONS, context={2: 4})
    assert product_page.placement == "product"
    assert product_page.eligibility.mask([2]).nonzero()[1].tolist() == [0, 1, 2, 3]
    cart = make_history(sessions=SESSIONS, placement="cart")
    assert [row.nonzero()[0].tolist() for row in cart.eligibility.mask([0, 2])] == [
        [0, 3, 4],
        [1, 2, 4],
    ]


@pytest.mark.parametrize(
    ("sessions", "message"),
    [({0: {"baskets": [1]}}, "baskets"), ({0: {"basket": [5]}}, "item ids must be from 0 to 4")],
)
def test_invalid_session_is_rejected(sessions, message):
    with pytest.raises(InputError, match=message):
        make_history(sessions=sessions)
