from onbeat.model.errors import ConfigError
from onbeat.triggers.exclusions.base import Exclusion


def exclusion_from_data(data: object) -> Exclusion:
    raise ConfigError("the stored exclusion is of an unknown kind; upgrade onbeat")
