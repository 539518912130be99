"""Print the figures in docs/results/sellers.md: seller exits, and their effect on consumers."""

import numpy as np
import polars as pl

import market

SEEDS = range(10)
WINDOW_STEPS = 20
IN_WINDOW = pl.col("step") > 80
GREEDY_SPECS = ["popular", "mf", "oracle"]
BASE_BY_FAIR_SPEC = {"fair": "mf", "fair,floor=1": "mf", "fair,base=popular": "popular"}
OVERRIDES_BY_CHOICE = {"Unforced": {}, "Forced": {"consumers.choice.forced": True}}


def measure_run(spec, seed, overrides):
    """Return one run's exit rates, and its utility per visit and revenue per step in the window."""
    simulation = market.Simulation("marketplace", spec, seed, values=overrides)
    log = simulation.run()
    world = simulation.world
    preferences = world.preferences

    # Mainstream tastes are centered on 0.5 on every axis, and niche tastes on -0.5.
    niche_mask = pl.Series(preferences.consumer_points.mean(axis=1) < 0)
    is_niche_consumer = pl.lit(niche_mask).gather(pl.col("consumer"))
    item_coordinates = preferences.item_points.mean(axis=1)
    is_niche_seller = world.by_seller(np.arange(world.n_items), item_coordinates) < 0
    is_active_seller = world.by_seller(world.listed) > 0
    purchases = log.purchases.filter(IN_WINDOW)
    visits = log.visits.filter(IN_WINDOW)

    def compute_utility_per_visit(predicate):
        return purchases.filter(predicate)["utility"].sum() / len(visits.filter(predicate))

    return {
        "niche seller exits, %": 100 * (1 - is_active_seller[is_niche_seller].mean()),
        "other seller exits, %": 100 * (1 - is_active_seller[~is_niche_seller].mean()),
        "niche utility": compute_utility_per_visit(is_niche_consumer),
        "other utility": compute_utility_per_visit(~is_niche_consumer),
        "revenue": (purchases["price"] * purchases["quantity"]).sum() / WINDOW_STEPS,
    }


def measure_strategy(spec, overrides):
    """Return a table with a row for each seed."""
    return pl.DataFrame([measure_run(spec, seed, overrides) for seed in SEEDS])


def print_estimates(title, table):
    print(title)
    for column in table:
        print(f"    {column.name}: {market.estimate(column)}")


def main():
    baseline_by_spec = dict.fromkeys(GREEDY_SPECS, "random") | BASE_BY_FAIR_SPEC
    for choice_name, overrides in OVERRIDES_BY_CHOICE.items():
        print(f"{choice_name} choice")
        tables = {spec: measure_strategy(spec, overrides) for spec in ["random", *baseline_by_spec]}
        print_estimates("random", tables["random"])
        for spec, baseline in baseline_by_spec.items():
            print_estimates(f"{spec}, minus {baseline}", tables[spec] - tables[baseline])
        for spec in "random", "mf", "oracle":
            no_exits = measure_strategy(spec, overrides | {"dynamics.seller_exit.period": 1000})
            print_estimates(f"{spec}, minus the same without exits", tables[spec] - no_exits)

    ample_stock = {"items.stock": 1_000_000}
    difference = measure_strategy("fair,floor=1", ample_stock) - measure_strategy("mf", ample_stock)
    print_estimates("With ample stock: fair,floor=1, minus mf", difference)


if __name__ == "__main__":
    main()
