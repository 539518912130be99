"""The roles that a column can have, and the headers that indicate each role."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain

# For each role, patterns of normalized headers in descending priority. A file in which two headers
# match the same pattern is ambiguous.
RoleSchema = dict[str, list[str]]

NONE = "none"  # as a column name, it disables the role
IGNORE = "ignore"  # as a role, it leaves the column unread
ORDER_ROLES = {"quantity", "price", "total", "order"}  # these identify rows as order lines
DISCOUNT_ROLES = ("discount", "unit_discount", "discount_rate", "order_discount")
ADJUSTMENT_ROLES = (*DISCOUNT_ROLES, "discount_tax", "order_total")
REFUND_ROLES = ("refund", "order_refund")
REVERSAL_ROLES = ("cancelled", "returned")
FALLBACK_ROLES = {"consumer": "consumer_fallback", "item": "item_fallback"}  # for an empty id
_AMOUNT_ROLES = ("total", *ADJUSTMENT_ROLES, *REFUND_ROLES, "payment", "line_cost")
NUMERIC_ROLES = {
    *_AMOUNT_ROLES,
    "rating",
    "quantity",
    "price",
    "cost",
    "margin",
    "position",
    "propensity",
}
_ROLES_WITH_FLAGS = {
    *ORDER_ROLES,
    "consumer",
    "item",
    "rating",
    "time",
    "position",
    "click",
    "propensity",
}

CURRENCY = "(usd|eur|gbp|cad|aud|nzd|chf|sek|nok|dkk|pln|czk|jpy|cny|inr|brl|mxn|idr|vnd|zar)"
_ID = "(id|no|nr|num|number|code|key|ref)"
_CONSUMER = "(consumer|user|customer|cust|client|buyer|shopper|member|reviewer|visitor)"
_ITEM = "(item|product|prod|article|movie|film|book|game|song|track|artist|recipe)"

# Patterns for the words of a header.
QUANTITY_HEADER = "qty|quantity|units"
ID_HEADER = f"({_ID}|ids|phone|zip|isbn|ean|upc|sku)$"

_EMAILS = ["(customer|buyer|user)?email|emailaddress", "billingemail", "userpseudoid|anonymousid"]
_ITEMS = [
    "parentasin",  # newer Amazon datasets key their item metadata by it
    f"({_ITEM}|stock){_ID}|asin|isbn|iid|(business|anime|app|video|course|items|products)id",
    "(product|item|lineitem|variant)?sku|ean|upc|gtin|barcode",
    _ITEM,
    f"(sku|variant|goods|part|material){_ID}|(seller|merchant)sku|plu",
]
_TITLES = ["(product|item|movie|book)title", "(product|item|lineitem|article|movie)name", "title"]
_DESCRIPTIONS = [
    "(product|item)description",
    "articledescription|(product|item)desc|(goods|sku)name",
]
_SELLERS = ("seller", "vendor", "merchant", "supplier", "manufacturer", "brand")
_ATTRIBUTES: RoleSchema = {
    "category": [
        "(product|item)?category|(product)?categoryname|genre",
        "maincategory",
        "categories|genres|class",
        "producttype|department|categorycode",
        "categoryid",
        "categoryname1",
    ],
    # Any of these is acceptable, so two are not ambiguous.
    "seller": [noun + end for noun in _SELLERS for end in ("", "name", "id")]
    + ["(item|product)brand"],
    "price": [
        "(unit|lineitem|item)price|price(perunit|each)",
        "(product)?price",
        "(sales?|selling|net|final|discounted|unitsale|unitselling)price|price(paid|peritem)",
        f"(unit)?price{CURRENCY}",
    ],
    "cost": [f"unitcost{CURRENCY}?|cost(price|peritem|perunit)"],
    "margin": ["unitmargin"],
}

HISTORY_SCHEMA: RoleSchema = {
    "consumer": [
        "customeruniqueid",
        f"({_CONSUMER}|account){_ID}|uid",
        _EMAILS[0],
        f"{_CONSUMER}|(buyer|customer)?username",
        f"(household|loyalty|loyaltycard|patron|purchaser|subscriber){_ID}|household",
        *_EMAILS[1:],
        "(client|member|shopper)email",
        f"card{_ID}",
        "customername",
        "(client|member|buyer)name",
    ],
    "item": [*_ITEMS, *_TITLES, *_DESCRIPTIONS],
    "rating": [
        "ratings|(book|star|user)?rating",
        "stars|overall|(review)?score",
        "(is)?liked|like(dislike)?|thumbs?(up)?|thumbsupdown|upvoted|votedup",
    ],
    "time": [
        "timestamp|unix(review)?time",
        "(invoice|order|purchase|transaction|rating|review)date|(rated|ordered|purchased)at|"
        "orderpurchasetimestamp|eventtime",
        "datetime|createdat",
        "date",
        "(transaction|order|purchase|event|sale)(timestamp|datetime)",
        "(sales?|event)date",
        "(review|order)?time|ts|created|day",
    ],
    "clock": ["(order|invoice|transaction)?time"],  # the time of day, beside a date
    "quantity": [
        "quantityrefund",  # `Quantity (- Refund)`, which is net
        "qty|(lineitem)?quantity|quantity(ordered|purchased)",
        "units",
        "(item|product|order|line|sales)(qty|quantity)|(qty|quantity|units)(ordered|sold)|pieces|pcs",
        "shippedquantity|quantityshipped",
    ],
    "order": [
        f"order{_ID}",
        f"(invoice|transaction|basket|receipt){_ID}",
        "order|invoice",
        f"(.+order|sales?|bill|ticket|txn){_ID}|ordername",
    ],
    "status": [
        "(order|financial)status|eventtype",
        "status|event",
        "(behaviou?r|action|interaction|activity)type|eventname",
        "behaviou?r|action|interaction",
    ],
    "title": [*_TITLES, f"description|{_DESCRIPTIONS[0]}", _DESCRIPTIONS[1]],
    **_ATTRIBUTES,
    # A header alone never assigns these roles.
    **{role: [] for role in (*_AMOUNT_ROLES, *REVERSAL_ROLES, "line", "parent")},
    FALLBACK_ROLES["consumer"]: _EMAILS,
    FALLBACK_ROLES["item"]: [*_ITEMS[1:3], *_TITLES[:2]],
}
ITEM_FILE_SCHEMA: RoleSchema = {
    "item": [*_ITEMS[:4], "id|code", _ITEMS[4]],
    "title": [*_TITLES, "name", *HISTORY_SCHEMA["title"][3:]],
    **_ATTRIBUTES,
    "price": [*_ATTRIBUTES["price"], "retailprice", "listprice", "regularprice"],
    "cost": [*_ATTRIBUTES["cost"], "cost", "(standard|product)cost"],
    "margin": ["unitmargin", "margin"],
}
CONSUMER_FILE_SCHEMA: RoleSchema = {
    "consumer": [*HISTORY_SCHEMA["consumer"], "id"],
    "segment": [f"({_CONSUMER}|loyalty)?(segment|tier)"],
}
IMPRESSION_SCHEMA: RoleSchema = {
    "consumer": HISTORY_SCHEMA["consumer"],
    "item": [*_ITEMS, "(action|arm)(id)?"],
    "position": ["position|pos", "rank", "slot"],
    "click": ["(is)?click(ed)?", "clicks", "reward"],
    "propensity": ["propensity(score)?|pscore", "probability|(action)?prob"],
    "time": [*HISTORY_SCHEMA["time"], "impressiontime|shownat"],
    "clock": HISTORY_SCHEMA["clock"],
}


def rank_header(header: str | None, patterns: list[str]) -> int | None:
    """Return the index of the first pattern that `header` matches, with or without its suffix."""
    keys = (normalize_header(header or ""), to_words(header or "").replace(" ", ""))
    matches = (any(re.fullmatch(pattern, key) for key in keys) for pattern in patterns)
    return next((index for index, is_match in enumerate(matches) if is_match), None)


def count_known_headers(headers: Iterable[str | None], schema: RoleSchema) -> int:
    """Count the distinct headers that indicate some role."""
    pattern = re.compile("|".join(chain(*schema.values())))
    return sum(bool(pattern.fullmatch(normalize_header(header))) for header in {*headers} if header)


@lru_cache(4096)
def normalize_header(header: str) -> str:
    """Remove a header's case, spaces, punctuation, and any unit or RecBole type suffix."""
    header = re.sub(r":(token|float)(_seq)?$|(?<=.)[(\[].*[)\]]$", "", header.strip())
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", header).casefold())


@lru_cache(4096)
def to_words(text: str) -> str:
    """Convert an identifier such as `addToCart` or `ADD_TO_CART` to `add to cart`."""
    separated = re.sub(r"([a-z])([A-Z])", r"\1 \2", text).replace("%", " percent ")
    return re.sub(r"[\W_]+", " ", separated).casefold().strip()


def format_flag(role: str, column: str = "COL", schema: RoleSchema = HISTORY_SCHEMA) -> str:
    """Format the command-line flag that maps `column` to `role`."""
    if schema is ITEM_FILE_SCHEMA:
        return f"--items-column {role}={column}"
    has_flag = role in _ROLES_WITH_FLAGS or role == IGNORE
    return f"--{role} {column}" if has_flag else f"--column {role}={column}"
