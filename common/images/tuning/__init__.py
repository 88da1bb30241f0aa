"""What the classifiers do alike to train well: the plan, the linear probe and augmentation."""
