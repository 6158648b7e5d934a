"""What the user wants: the precision of each tensor."""

from tfquant.recipe.precision import FLOAT, Precision, SettingsLike, complete
from tfquant.recipe.recipe import Recipe, RecipeLike, as_recipe, check_all_rules_match, check_version, resolve
from tfquant.recipe.rule import Rule, Site
