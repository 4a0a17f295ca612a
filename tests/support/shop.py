"""The contract of a shop that picks an offer for each visitor."""

COUNTRIES, OFFERS = ["DE", "FR", "US"], ["none", "discount", "free shipping"]
CONTRACT = {
    "observations": [{"name": "country", "labels": COUNTRIES}, {"name": "basket", "shape": 1}],
    "actions": [{"name": "offer", "labels": OFFERS}],
}
VISITOR = {"country": "DE", "basket": 1}
