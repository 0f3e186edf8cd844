from prectrain.rules.mode import Rulebook as Rulebook
