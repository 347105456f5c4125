"""Updating the agent itself.

    fetch -> build an environment -> rehearse -> switch -> trial -> commit
    `----------------- the old agent ---------------'    the new, under the launcher

The launcher belongs to the base, the agent that was installed by hand, and no release replaces it.
So the documents of `handover`, `rehearsal` and `decisions.installed_agents` pass between versions
of any age.
"""
