"""A shop's catalogue: several photos of each product, under one title."""

import csv
import json

from clipmill.shards.writer import write_shards
from tests.support.samples import WORDS, encode, picture


def catalogue_rows(products=12, photos=3):
    """Two neighbouring products have one brand."""
    return [
        {"image": f"{n}.png", "title": f"{WORDS[p % 13]} {WORDS[p // 13]}", "Product ID": p, "brand": f"b{p // 2}"}
        for n, p in enumerate(p for p in range(products) for _ in range(photos))
    ]


def write_table(path, rows):
    for row in rows:
        picture(int(row["image"].removesuffix(".png"))).save(path.parent / row["image"])
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_tars(folder, rows):
    def members(row):
        image = encode(picture(int(row["image"].removesuffix(".png"))))
        return {"png": image, "txt": row["title"].encode(), "json": json.dumps(row).encode()}

    write_shards(folder, ((f"{n:04}", members(row)) for n, row in enumerate(rows)), 20)
    return folder
