import csv
import statistics
from concurrent.futures import ThreadPoolExecutor

with open("readings.csv") as file:
    rows = list(csv.DictReader(file))
pool = ThreadPoolExecutor(4)
levels = list(pool.map(lambda row: float(row["level"]), rows))
print(len(levels), "readings, mean", round(statistics.mean(levels), 3))
