"""The headers of known shop exports, where they differ from the usual meanings."""

import attrs

from market.data.roles import RoleSchema


@attrs.frozen
class Preset:
    """The columns of one export format.

    Attributes:
        name: The name of the platform.
        signature: Patterns of the normalized headers that together identify the format.
        headers: Patterns that take priority over those of `HISTORY_SCHEMA`.
        is_net: Whether the price is after discounts.
    """

    name: str
    signature: list[str]
    headers: RoleSchema
    is_net: bool = False


_SHOPIFY = {
    "consumer": ["email"],
    "consumer_fallback": ["phone"],
    "order": ["name"],
    "discount": ["lineitemdiscount"],
    "order_discount": ["discountamount"],
    "order_total": ["subtotal"],
    "order_refund": ["refundedamount"],
}
# From the Advanced Order Export plugin. `Item #` is the line number within the order.
_WOOCOMMERCE = {
    "consumer": ["emailbilling"],
    "item": ["sku", "productid", "itemname", "name"],
    "item_fallback": ["itemname", "name"],
    "title": ["itemname", "name"],
    "price": ["itemcost"],
}
# The table sales_order_item, joined to its orders. A product with options has a second row.
_MAGENTO = {
    "item": ["sku"],
    "item_fallback": ["name"],
    "title": ["name"],
    "order": ["incrementid"],
    "quantity": ["qtyordered"],
    "discount": ["discountamount"],
    "discount_tax": ["discounttaxcompensationamount|hiddentaxamount"],
    "line": ["itemid"],
    "parent": ["parentitemid"],
}
_AMAZON = {"total": ["itemprice"], "discount": ["itempromo(tion)?discount"]}
# The BigQuery export, with a row for each item of an event.
_GA4 = {
    "item": ["(items)?itemid"],
    "item_fallback": ["(items)?itemname"],
    "title": ["(items)?itemname"],
    "quantity": ["(items)?quantity"],
    "price": ["(items)?price"],
    "category": ["(items)?itemcategory"],
    "seller": ["(items)?itembrand"],
    "time": ["eventtimestamp"],
    "order": ["(ecommerce)?transactionid"],
    "status": ["eventname"],
}

PRESETS = [
    Preset("Shopify", ["name", "lineitemquantity", "lineitemprice"], _SHOPIFY),
    Preset("WooCommerce", ["ordernumber", "itemcost"], _WOOCOMMERCE, is_net=True),
    Preset("Magento", ["sku", "qtyordered", "(parent)?itemid|incrementid"], _MAGENTO),
    Preset("Amazon", ["(orderitem|amazonorder)id", "purchasedate", "itemprice"], _AMAZON),
    Preset("GA4", ["eventname", "userpseudoid"], _GA4, is_net=True),
]
