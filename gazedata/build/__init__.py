"""From a raw dataset to shards: the plan, the workers, and the journal that resumes them."""
