"""Plans jobs and assembles the components. The only package that imports every stage."""
