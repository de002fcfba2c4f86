"""The constants of the tests against chance, of the healthy band and of the losses.

Each of them changes results. After changing one, run `python -m benchmarks.calibration`. A comment
names the row there that fails when its rule is switched off, if one is known.
"""

# The rule for groups. Its tests are valid on both sides of these, which only decide the power.
# A concept hardly varies inside levels that leave less than this share of it. With few levels,
# which no test could move, any share will do.
HARDLY_VARIES, FEW_LEVELS = 0.1, 10
# The cells of crossed groups are held fixed if they leave this share, or if they are few.
CHEAP_CELLS, FEW_CELLS = 0.75, 30
# The position is held fixed given so many samples for each, unless it explains this share.
# Without it, "masks and neurons in one corner" has false alarms.
FEWEST_PER_POSITION, FIXED_BY_POSITION = 10, 0.5
# Fractions with more distinct values than this are a covariate, whose spline has so many terms at
# most.
FEW_VALUES, MOST_KNOTS = 8, 12
# So are whole numbers, for a concept whose p-value against that spline is at most this. With 0,
# ages in whole years give false alarms. Numbers are consecutive if this share of them is.
TREND, CONSECUTIVE = 0.1, 0.75
# A series is cut into runs if that raises the variance by the first factor. The runs are so long
# that they miss the second at most, by which the test then makes up.
NO_RUNS, RUN_INFLATION = 1.1, 1.25
# A sentence names a fixed group that explains this share of a concept.
CONFOUNDING = 0.05
# A concept goes with the classes, for an ablation, if they explain this share.
WITH_CLASSES = 0.1
# Extreme samples that hold this share of a concept may be extreme because of it.
OWN_SHARE = 0.2

# The nulls of traits. The noise of a class with this many clusters hardly matters.
LARGE_CLASS = 100
# Sizes within this ratio are alike.
NEARLY_EQUAL = 1.1
# Rare classes stay out of a test only while the others have a number of splits in this range.
FEWEST_TABLES, ENOUGH_TABLES = 30, 1000
# Permuting labels reduces the data again for each draw, so the draws share this many samples. Each
# gets at least so many, and so many of each class.
PERMUTED_SAMPLES, FEWEST_PERMUTED, FEWEST_PER_CLASS = 2**21, 2048, 8

# The test of the best neurons. Its baseline is the score that so many neurons pass by chance.
PASSING_BY_CHANCE = 2
# So many clusters at most are permuted, if a concept's variance inside them is at most this share.
# With signs alone, "an attribute of 12 speakers" has no power. Else so many blocks get signs.
MOST_PERMUTED, MOSTLY_BETWEEN, SIGN_BLOCKS = 256, 0.4, 128
# A variance of one cluster or one neuron is drawn towards that of all, as if by so many values.
PRIOR_FREEDOM = 10
# A neuron's own variance counts for at most so many times the layer's. One that fires only for the
# concept has all of its noise there, which must not cost it.
MOST_WIDENED = 4
# It does not count for a neuron that is active on this share of the samples at most. With 0, "10 of
# 2,000 samples, sparse units" has no power.
SPARSE = 0.2
# Classes count as all sampling noise if that makes up one part in so many of their variance.
NOISE_MARGIN = 10
# A rare concept lies in so many clusters and samples at most. With so few, it is rare in any case.
# Without shifts, "10 tokens, sparse units" has no power. With shifts for all concepts, "frames of
# 10 speakers who differ" has false alarms.
MOST_PIECES, MOST_SHIFTED, FEW_SAMPLES = 128, 20_000, 32
# By default there are so many draws. A job whose draws would sum more terms than this gets fewer.
DRAWS, FEWEST_DRAWS, MOST_TERMS = 999, 99, 6e10

# The healthy band. Groups that need about the same share held out use the same remainder.
HELD_OUT_SHARES = (1 / 10, 1 / 4, 1 / 2)
# Noise makes most detectors if the remainder has this many times the reference's, or if stand-ins
# get less than this share of the way from chance to a Dice of 1. Without these, too many
# healthy groups of "scores mostly under it" fall below the band.
NOISE_MADE, BEYOND_CHANCE = 1.25, 0.15

# A band needs so many individuals in the reference, and a limit for losses so many.
FEWEST_STAND_INS, FEWEST_CONTROLS = 10, 5

# Losses, which `python -m benchmarks.calibration.losses` measures. A smaller loss is not material.
LEAST_LOSS = 0.05
# A group that keeps less than this share is not called clear, even if it cannot be named.
LEAST_CLEAR = 0.5
# Individuals have contrasts of their own if this share of a concept's variance lies inside them.
VARIES_INSIDE = 0.1
# The degrees of freedom that healthy individuals' Student's t may have, each with its prior.
TAILS = ((4, 0.3), (1000, 0.7))
# Where the reference shows no spread: the median of its lognormal prior, that one's standard
# deviation, and the least that the compared groups can bring it down to.
ASSUMED_SPREAD = (0.12, 0.5, 0.04)
# Detectors are chosen again on both halves of so many splits. Where all of them passed the
# threshold by luck, that shows only half of the luck. With a factor of 0, "the same in a
# population" has false alarms.
HALVINGS, LUCK_FACTOR = 4, 2

# Ties. Scores this close to each other, or to a threshold, differ by rounding alone.
TIE = 1e-12
# So does a fit from its values, if it leaves this share of their squares.
NOTHING_LEFT = 1e-7
# A draw that is the real concept again must not fall short of it. This share is allowed for its
# statistic, for its scores as they are kept in single precision, and for its sums over samples.
STATISTIC_TIE, POOLED_TIE, DRAW_TIE = 1e-9, 1e-6, 1e-5
