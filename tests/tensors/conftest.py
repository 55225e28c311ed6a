from hypothesis import settings

# pytest tests/tensors/test_random_programs.py --hypothesis-profile=thorough
settings.register_profile("thorough", max_examples=5000)
