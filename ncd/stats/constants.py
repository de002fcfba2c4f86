"""The constants of the tests against chance, of the healthy band and of the losses.

Each of them changes results. After changing one, run `python -m benchmarks.calibration`. A comment
names the row there that fails when its rule is switched off, if one is known.
"""

# The choice of clusters. A group fixes a concept if it explains this share of its variance: with
# many values, with fewer, and for traits with fewer. A few wrong labels must not hide that.
# Without it, "two classes, 16 speakers" has false alarms.
NEARLY_FIXED, ALL_BUT_FIXED, EXACTLY_FIXED = 0.5, 0.9, 1 - 1e-9
# How many values are many: of a group that has one value in each item, and of any other.
MANY_GROUPS, MANY_KINDS = 8, 20
# A group leans to one side of an annotation if it explains this share.
LEANING = 0.1
# A concept goes with the classes, for an ablation, if they explain this share.
WITH_CLASSES = 0.1
# Extreme samples that hold this share of a concept may be extreme because of it.
OWN_SHARE = 0.2

# The nulls of traits. The noise of a class with this many clusters hardly matters.
LARGE_CLASS = 100
# Sizes within this ratio are alike. Clusters go with a concept from this ratio to chance.
# If all were alike, "long tail, noise alone" and "speakers take sides" would have false alarms.
NEARLY_EQUAL, TAKING_SIDES = 1.1, 1.25
# Rare classes stay out of a test only while the others have a number of splits in this range.
FEWEST_TABLES, ENOUGH_TABLES = 30, 1000
# Permuting labels reduces the data again for each draw, so the draws share this many samples. Each
# gets at least so many, and so many of each class.
PERMUTED_SAMPLES, FEWEST_PERMUTED, FEWEST_PER_CLASS = 2**21, 2048, 8

# The nulls of annotations. So many clusters at most are permuted, or so many blocks get signs.
# With signs alone, "an attribute of 12 speakers" has no power.
MOST_PERMUTED, SIGN_BLOCKS = 1024, 64
# Permuted clusters keep to a level if this share of the samples is in their most common one.
# Without it, "12 matched pairs" has false alarms.
NESTED_IN_LEVELS = 0.75
# Without widening, "6 patients who vary more than the others" has false alarms. It is bounded, as a
# neuron that fires only for the concept has all of its noise there, which must not cost it.
MOST_WIDENED = 2
# A rare concept lies in so many clusters and samples at most. With so few, it is rare in any case.
# Without shifts, "10 tokens, sparse units" has no power. With shifts for all concepts, "frames of
# 10 speakers who differ" has false alarms.
MOST_PIECES, MOST_SHIFTED, FEW_SAMPLES = 256, 20_000, 32
# Draws keep their positions given so many samples for each, unless those explain this share.
# Without it, "masks and neurons in one corner" has false alarms.
FEWEST_PER_POSITION, FIXED_BY_POSITION = 10, 0.5

# The healthy band. Groups that need about the same share held out use the same remainder.
HELD_OUT_SHARES = (1 / 10, 1 / 4, 1 / 2)
# Noise makes most detectors if the remainder has this many times the reference's, or if stand-ins
# get less than this share of the way from chance to a Dice of 1. Without these, too many
# healthy groups of "scores mostly under it" fall below the band.
NOISE_MADE, BEYOND_CHANCE = 1.25, 0.15

# Losses. A band of no width, as from inputs without noise, must not turn rounding into a loss.
LEAST_LOSS = 0.05
# Degrees of freedom for Student's t. Some healthy groups stray much further than a normal
# distribution allows, so a loss must be rare under heavy tails. Light tails only raise a doubt.
HEAVY_TAILS, LIGHT_TAILS = 4, 30

# Ties. Scores this close to each other, or to a threshold, differ by rounding alone.
TIE = 1e-12
# A draw that is the real concept again must not fall short of it. This share is allowed for its
# statistic, for its scores as they are kept in single precision, and for its sums over samples.
STATISTIC_TIE, POOLED_TIE, DRAW_TIE = 1e-9, 1e-6, 1e-5
