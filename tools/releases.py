"""The commit of each earlier release. CHANGELOG.md says what the releases changed."""

COMMITS = {"0.1": "fe96e6a", "0.2": "ad50220", "0.3": "bac9d7d"}


def name_commit(commit: str) -> str:
    """Return what a table calls a commit of this project: by its number, if it is a release."""
    for release, release_commit in COMMITS.items():
        if commit.startswith(release_commit):
            return f"release {release}"
    return f"our commit `{commit}`"
