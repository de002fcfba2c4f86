"""`probe`: is a concept encoded, where, and over how many neurons?"""
